"""The ways to prove or refute an array, with a file for each kind of evidence.

Each source takes an `Observation` and one of its arrays, and returns `Proved`, `Refuted` or
`Unknown`. None of them sees the evidence that has been gathered so far.
"""
