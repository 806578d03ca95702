"""A task reads its data as cases, gets an answer to each by running the model as often as it needs, and names the
metrics that score those answers. To add one, subclass `Task` and enter it in `choices.TASKS`.
"""
