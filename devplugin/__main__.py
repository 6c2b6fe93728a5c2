from devplugin.cli import main

main()
