"""What one stage of the compiler tells a later one, in an instruction's backend_config."""

ASYNC = '"async"'
"""A collective that may overlap with what follows it."""
ONE_SHOT = '"one-shot"'
"""An all-reduce that is to be a kernel over peer memory."""
FLAT = '"flat"'
"""A scatter of single elements into flat arrays, whose flags can be trusted."""
IN_ORDER = '"in order"'
"""A reduce-window whose reducer is not associative."""
