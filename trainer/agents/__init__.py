"""Episodes with tools: the user's code in its processes, each family's format of calls, and the turns between."""
