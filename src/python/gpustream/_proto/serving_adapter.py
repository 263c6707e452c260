"""The one type that is read out of a protobuf Any: TF Serving's adapter config."""

ADAPTER_TYPE = "tensorflow.serving.SavedModelBundleSourceAdapterConfig"
ADAPTER_URL = f"type.googleapis.com/{ADAPTER_TYPE}"
