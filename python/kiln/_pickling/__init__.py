"""Pickles a wrapper's original into bytes that stay unopened until a load asks for them.

Saved files name the functions that rebuild objects, so one that moves needs a row in the table of `unpickler`.
"""
