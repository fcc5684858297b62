name: folder
