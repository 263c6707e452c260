<?xml version="1.0" ?>
<!DOCTYPE nvidia_smi_log SYSTEM "nvsmi_device_v12.dtd">
<nvidia_smi_log>
	<attached_gpus>1</attached_gpus>
	<gpu id="00000000:01:00.0">
		<product_name>NVIDIA L4</product_name>
		<mig_mode>
			<current_mig>N/A</current_mig>
		</mig_mode>
		<uuid>GPU-00000000-1111-2222-3333-444444444444</uuid>
		<fb_memory_usage>
			<total>23034 MiB</total>
			<reserved>434 MiB</reserved>
			<used>600 MiB</used>
			<free>22000 MiB</free>
		</fb_memory_usage>
	</gpu>
</nvidia_smi_log>
