"""What a metric is, and the metrics of one output. The other tasks have theirs beside them."""
