import tensorflow as tf

cards = tf.config.list_physical_devices("GPU")
if cards:
    tf.config.set_logical_device_configuration(
        cards[0], [tf.config.LogicalDeviceConfiguration(memory_limit=3072),
                   tf.config.LogicalDeviceConfiguration(memory_limit=1536)])
