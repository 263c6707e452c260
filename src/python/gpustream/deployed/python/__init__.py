"""The configs that Python code comes to, worked out from its syntax tree. Nothing is ever run.

`statements` follows the code in order with constants alone, and whatever else it computes is an
`Unknown`. `process` knows what TensorFlow's functions do. Where an unknown condition decides a
setting, `reading` follows the code again for the other arm.
"""
