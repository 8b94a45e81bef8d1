"""`peerloom data compare`: whether a dataset version teaches a model better than another."""
