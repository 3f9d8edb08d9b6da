"""The decode loop that lives on the device. `docs/architecture.md` follows one call through it."""
