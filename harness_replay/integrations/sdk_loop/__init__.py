"""What the integrations with providers' own SDKs share. A `Dialect` holds what differs."""
