"""Posts different small images to the search service. usage: uploads.py PORT COUNT"""

import io
import os
import sys
import urllib.request

from PIL import Image

opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
for _ in range(int(sys.argv[2])):
    image = io.BytesIO()
    Image.frombytes("RGB", (8, 8), os.urandom(192)).save(image, "bmp")
    head = b'--B\r\nContent-Disposition: form-data; name="file"; filename="a.bmp"\r\n\r\n'
    request = urllib.request.Request(
        f"http://127.0.0.1:{sys.argv[1]}/image",
        head + image.getvalue() + b"\r\n--B--\r\n",
        {"content-type": "multipart/form-data; boundary=B"},
    )
    opener.open(request).read()
