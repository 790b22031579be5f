"""What this computer is, and how to install llama-cpp-python on it.

Only the standard library is used here, because this runs before anything else is installed.
`facts` looks, `install.plan` decides, and `install` acts.
"""
