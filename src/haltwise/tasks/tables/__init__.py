"""The one way in for a user's table.

`formats` gives any file's rows, `columns` says which column holds what, `reader` joins the two, and
`labels` maps the labels onto classes.
"""
