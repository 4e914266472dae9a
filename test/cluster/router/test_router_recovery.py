"""The recipes of docs/router-recovery.md."""
