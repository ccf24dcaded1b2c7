"""How the patch finds its places in a library, checks them, changes them and reports."""
