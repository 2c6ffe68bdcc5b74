"""The modules' panels. Only this package imports Qt, through Slicer's PythonQt. Names follow Slicer's camel case."""
