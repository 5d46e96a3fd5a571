"""From the samples of a batch to the records of the program's data: which row to open, and which column.

Nothing here costs a healthy step anything. It is imported after a trip or an alert, and reads what the program holds
then. `batch` finds the samples at fault, and `exclusion` runs the step without them. `objects` and `tables` find the
program's data, `matching` finds the samples in it, and `naming` makes records of the result. None of that calls the
program's Python. Only `following` does.
"""
