"""`python -m benchmarks [SECTION ...]` prints the tables of docs/benchmark.md."""
