"""Records, their stored form, the backend seam, cursors and the writer."""
