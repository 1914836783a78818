"""The ways to prove or refute an array, one to a file.

Each source takes an `Observation` and one of its arrays, and returns `Proved`, `Refuted` or
`Unknown`. No source knows what another has said.
"""
