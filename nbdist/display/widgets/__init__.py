"""What runs in the browser, and the kernel's end of it. Imported only once a widget is due."""
