"""What is only about Popescu, Sáez de Ocáriz Borde and Liò (arXiv:2607.20519): its claims and its figures.

A recipe switches this on with `paper = true`. Only `api.py` and the command line import it.
"""
