"""Which GPU and which cores each rank gets. Pure: nothing here touches the machine."""
