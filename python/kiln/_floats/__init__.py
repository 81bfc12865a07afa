"""Lets one trace serve every value of a float argument.

The binding passes such a float to the engine as a 0-d float64 tensor. The recorded run gets a stand-in for it, whose
uses become ops on that tensor. Where the run needs the number itself, it is taken back and made again with a constant.
"""
