"""What happened in a session: types, the registry and the state machine that folds them. No I/O."""
