"""The viewer's server side. Its routes are private to its page, and free to change."""
