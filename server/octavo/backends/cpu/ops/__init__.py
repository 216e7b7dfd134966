"""A file for each op: its arguments, its kernel, and a function that adds it to a `Program`.

An op is a number of independent tasks. Its kernel takes (arguments, step, thread, task), and its
result must not depend on which thread runs a task, or on the other rows of the step.
"""
