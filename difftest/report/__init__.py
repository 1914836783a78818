"""The pieces from which every HTML page is made, and the page of `hlocheck corpus`."""
