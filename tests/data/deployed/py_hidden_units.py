import tensorflow as tf

hidden_units = [64, 32]
config = tf.ConfigProto(allow_soft_placement=True)
config.gpu_options.allow_growth = True
est = tf.estimator.DNNClassifier(hidden_units, columns, config=tf.estimator.RunConfig(session_config=config))
