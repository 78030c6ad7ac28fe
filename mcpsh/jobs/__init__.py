"""Background jobs: their record, the two stores for it, and what runs them."""
