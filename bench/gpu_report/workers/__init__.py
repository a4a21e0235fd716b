"""One module for each kind of stage. Each has `run(context, **arguments)`."""
