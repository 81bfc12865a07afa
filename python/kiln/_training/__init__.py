"""Lets a function that goes backward and steps an optimizer be compiled whole."""
