"""A seeded fault simulation of the whole stack on the file store. See docs/guarantees.md."""
