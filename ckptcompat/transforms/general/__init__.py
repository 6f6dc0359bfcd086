"""The verbs that users' rule files may use."""
