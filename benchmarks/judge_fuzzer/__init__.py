"""A fuzzer for the judge. Its method is in docs/judge-fuzzer.md."""
