"""Tell prose from other content: detect the content type of documents, and remove the code from prose."""
