"""What happened in a session: types, the registry and the transcript fold. No I/O."""
