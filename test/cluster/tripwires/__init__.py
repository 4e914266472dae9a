"""Code that roles plant must never run with more rights than they have. See docs/security.md."""
