"""Pickles a wrapper's original into bytes that stay unopened until a load asks for them.

Saved files name the functions here that rebuild objects, so those must keep their names and places.
"""
