"""A file for each family's way of calling tools. To add one, subclass `Calling` and list it in ../dialect.py."""
