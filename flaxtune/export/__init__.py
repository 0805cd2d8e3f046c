"""Exporting a trained model to formats that run without flaxtune."""
