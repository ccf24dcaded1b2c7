"""Prompt caches: rollback, prefixes, pages and files."""
