"""A survey of exported models from six fields, which looks for failures and slow corners."""
