"""Where bytes are kept. Each backend meets `journal.backend.Backend`."""
