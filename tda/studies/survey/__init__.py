"""The human baseline: a blind questionnaire, and its responses compared with a detector."""
