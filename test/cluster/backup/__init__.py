"""One tenant's backup: exports with rows and grants, and restore_tenant."""
