import tensorflow as tf


def open_session(graph):
    cfg = tf.ConfigProto(device_count={'GPU': 0}, allow_soft_placement=True,
                         intra_op_parallelism_threads=3)
    return tf.Session(graph=graph, config=cfg)
