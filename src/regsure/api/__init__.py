"""The public calls and their results: any kind of input in, a frozen result out."""
