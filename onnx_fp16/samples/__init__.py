"""The inputs that a model is run on: read from the user's files, built in, or made up from the graph.

`given.py` takes what a caller passes as `samples`, and `readers/` has one module for each file format.
`for_folder.py` chooses the samples of a model folder, `synthetic/` makes some where there are none, `probes/`
widens them towards real traffic, and `scenario.py` knows how a model is driven on a sample.
"""
