"""Plan files: the decisions of one conversion, saved so that they can be reviewed and applied to new weights."""
