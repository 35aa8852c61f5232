"""Suites: their configs, their cells, and the records that the cells leave."""
