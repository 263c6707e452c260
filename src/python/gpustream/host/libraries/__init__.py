"""How each library is held to its process's budget. `arming` imports these as they are needed.

None may start the driver until the program does, so that the program can still fork.
"""
